"""Lets `python -m shardline.gateway.cli` stand in for the installed command."""

from shardline.gateway.cli.main import main

raise SystemExit(main())
