BIN := .venv/bin
export PYTHON SOURCE

.PHONY: setup demo test
# The script returns at once if .venv is up to date.
setup:
	@bash tools/setup.sh

demo: setup
	$(BIN)/python -m hrldet_ros.ros.demo "$$SOURCE" demo_output

test: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy --num-workers 2
	OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive $(BIN)/pytest -n 2 --dist loadfile
