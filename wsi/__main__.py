from wsi.cli import main

main()
