from cuda_graphkit.cli import main

raise SystemExit(main())
