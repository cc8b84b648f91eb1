from vmffl.cli import main

main()
