from ghostgraft.cli import main

main()
