"""Where trainings run: in this process, in child processes, or in the children of MPI ranks."""
