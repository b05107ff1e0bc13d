from menndl.cli.app import main

main()
