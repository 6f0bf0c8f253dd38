from jaxtransfer.cli import main

main()
