"""`python -m transduct`."""

from transduct._cli.main import main

raise SystemExit(main())
