# The hooks use the tools in .venv, which `make lint` installs at the versions that CI uses.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types: [python]
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        files: ^feature_frontend/.*\.py$
        pass_filenames: false
      - id: import-linter
        name: import layers
        entry: .venv/bin/lint-imports
        language: system
        files: ^feature_frontend/.*\.py$
        pass_filenames: false
