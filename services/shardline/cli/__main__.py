"""Lets `python -m shardline.cli` stand in for the installed command."""

from shardline.cli.main import main

raise SystemExit(main())
