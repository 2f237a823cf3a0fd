from flopsan.cli.main import main

main()
