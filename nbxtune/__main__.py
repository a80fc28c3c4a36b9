def main() -> None:
    try:
        from nbxtune.cli.app import main as run_command

        run_command()
    except KeyboardInterrupt:
        # Ctrl-C among the imports, where no command is there yet to report it.
        raise SystemExit(130) from None


if __name__ == "__main__":
    main()
