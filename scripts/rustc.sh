#!/bin/sh
# Cargo compiles this workspace's crates through this script. Test harnesses run natively and once, so optimising them
# takes longer than it saves. A profile can't tell them from the libraries in the programs.
case " $* " in
*' --test '*) exec "$@" -C opt-level=0 ;;
*) exec "$@" ;;
esac
