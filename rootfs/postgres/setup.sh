#!/bin/sh
# Runs as root inside the image, after base's.
set -eu

# The package's own cluster takes its port and its locale from the building machine.
version=$(ls /usr/lib/postgresql)
pg_dropcluster "$version" main
# Only the sandbox can reach the server, and `user` has sudo there, so a password would guard nothing.
pg_createcluster --port 5432 --locale C.UTF-8 --pgoption ssl=off --pgoption timezone=UTC --pgoption log_timezone=UTC \
    --pgoption recovery_init_sync_method=syncfs "$version" main -- --auth trust --no-sync
printf '%s\n' 'CREATE ROLE "user" LOGIN SUPERUSER' 'CREATE DATABASE "user" OWNER "user"' |
    runuser -u postgres -- "/usr/lib/postgresql/$version/bin/postgres" --single -D "/etc/postgresql/$version/main" \
        -c exit_on_error=on postgres >/dev/null
