from relucid.cli import main

main()
