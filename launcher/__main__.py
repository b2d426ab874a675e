from swaprt_launcher.cli import main

main()
