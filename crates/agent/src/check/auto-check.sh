#!/bin/sh
# Prints the command that runs the project's tests, if it has any.
if [ -f Cargo.toml ]; then
    echo cargo test --no-fail-fast
elif [ -f go.mod ]; then
    echo go test -v ./...
elif [ -f pom.xml ]; then
    echo mvn --batch-mode test
elif grep -qs '"test" *:' package.json; then
    echo npm test
elif grep -qs '^test *:' Makefile; then
    echo make test
elif find . -name '.?*' -prune -o \( -name 'test_*.py' -o -name '*_test.py' \) -print | grep -q .; then
    echo python3 -m pytest -q
fi
