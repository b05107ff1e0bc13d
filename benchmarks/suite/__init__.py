"""A suite of real data sets, on which any commit of menndl and its rivals are compared. See results/README.md."""
