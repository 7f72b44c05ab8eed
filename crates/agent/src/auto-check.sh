#!/bin/sh
# Runs the project's tests. Exits with 77 if it has none.
if [ -f Cargo.toml ]; then
    exec cargo test --no-fail-fast
elif [ -f go.mod ]; then
    exec go test -v ./...
elif [ -f pom.xml ]; then
    exec mvn --batch-mode test
elif grep -qs '"test" *:' package.json; then
    exec npm test
elif grep -qs '^test *:' Makefile; then
    exec make test
elif find . -name '.?*' -prune -o \( -name 'test_*.py' -o -name '*_test.py' \) -print | grep -q .; then
    exec python3 -m pytest -q
fi
exit 77
