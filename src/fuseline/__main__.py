from fuseline.cli import main

main()
