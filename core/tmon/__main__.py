from tmon_tui.cli import main

raise SystemExit(main())
