# Ships this checkout to a cluster whose nodes have Tokenshard's dependencies. From the root:
#
#   ray job submit --runtime-env configs/ray-runtime-env.yaml -- \
#       python -m tokenshard generate MODEL --config configs/multi-gpu.toml --prompt "Hi"

working_dir: .

# Ray also leaves out what .gitignore names.
excludes:
  - /.git/
  - /.venv/
  - /benchmarks/
  - /docs/
  - /tests/

env_vars:
  # Without it, results would reach the job's log in blocks.
  PYTHONUNBUFFERED: "1"
