TARGET := $(or $(CARGO_TARGET_DIR),$(CURDIR)/target)
# The guest agent's and the pool's native tests change users and mount file systems.
AS_ROOT := $(if $(filter 0,$(shell id -u)),,CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_RUNNER='sudo -E')
# One at a time: they share one emulated host, and some look at everything on it.
E2E := cargo test --locked --workspace --test e2e -- --test-threads=1
# The template comes first, since its build could use up the time of whichever test asked for it.
PYTEST := sh -c '"$$SANDTREE_BIN" up --recipe python && exec "$$0" "$$@"' scripts/python-test.sh
# In a folder of its own, since Cargo locks the one that it builds in.
CLIPPY := nice cargo clippy --locked --workspace --target-dir $(TARGET)/lint --config profile.dev.opt-level=0
AT_ONCE := $(MAKE) SIDE_BY_SIDE=1 --old-file build --old-file setup-dev --jobs

.PHONY: demo install test test-full chaos bench bench-search fuzz lint setup setup-dev build test-native test-vm test-vm-full test-install
.PHONY: test-python test-python-full
ifndef SIDE_BY_SIDE
.NOTPARALLEL:
endif
# Cargo would take make's number of jobs for its own.
export CARGO_MAKEFLAGS :=

demo: setup
	cargo build --locked --release --package sandtree
	$(TARGET)/release/sandtree up
	SANDTREE_BIN=$(TARGET)/release/sandtree scripts/demo.sh
	@echo 'The daemon is still running. `$(TARGET)/release/sandtree down` stops it.'

install: setup
	cargo install --locked --path crates/cli --target-dir $(TARGET)

# An emulated host has one CPU, so two run at a time, and the linters get what those leave.
test: test-native
	$(AT_ONCE) 3 test-vm test-python lint

test-full: test
	$(AT_ONCE) 2 test-vm-full test-python-full test-install

setup:
	scripts/setup.sh

setup-dev:
	scripts/setup.sh --dev

lint: setup-dev
	cargo fmt --all --check
	cargo fmt --manifest-path fuzz/Cargo.toml --check
	$(CLIPPY) --all-targets -- -D warnings
	$(CLIPPY) --test e2e -- -D warnings
	shellcheck .ci/run scripts/*.sh $$(find crates rootfs tests -name '*.sh')
	scripts/python-lint.sh

build: setup-dev
	cargo build --locked --workspace --all-targets

test-native: build
	$(AS_ROOT) cargo test --locked --workspace

test-vm: build
	scripts/with-host.sh sh -c '$(E2E) --skip full:: && scripts/demo.sh'

test-vm-full: build
	scripts/with-host.sh $(E2E) full::

test-python: build
	scripts/python-env.sh
	scripts/with-host.sh $(PYTEST)

test-python-full: build
	scripts/setup.sh --full
	scripts/with-host.sh $(PYTEST) --full -m full

chaos: build
	CHAOS_OPERATIONS=$(or $(OPERATIONS),1000) CHAOS_SEED=$(or $(SEED),1) scripts/with-host.sh $(E2E) --nocapture full::chaos

# The dev profile is optimised too.
bench: build
	scripts/with-host.sh $(TARGET)/debug/sandtree bench $(ARGS)

bench-search: build
	scripts/python-env.sh
	scripts/with-host.sh target/python/venv/bin/python python/tools/bench_search.py

fuzz: setup
	scripts/fuzz.sh

test-install: setup-dev
	tests/install.sh path
	tests/install.sh git
