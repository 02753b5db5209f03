from streamsvc.cli import main

main()
