from nexa_ds.cli import main

if __name__ == "__main__":
    main()
