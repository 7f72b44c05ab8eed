#!/bin/bash
# The template's start and ready commands. Each program's output is in /run/desktop/NAME.log.
set -u

export DISPLAY=:0
state=/run/desktop
settings=/etc/sandtree-desktop
export XENVIRONMENT=$settings/Xresources

# Where a try takes seconds, as in the emulated host, trying often would starve what is awaited.
await() {
    local began
    until began=$SECONDS && "$@" >/dev/null 2>&1; do sleep $((1 + 3 * (SECONDS - began))); done
}

has_screen() { xdotool getmouselocation; }
has_manager() { xdotool get_num_desktops; }
has_window() { xdotool search --onlyvisible "$@"; }
answers() { curl --silent --fail --noproxy '*' "http://127.0.0.1:$1"; }

screen() {
    # A cold boot finds the last one's.
    rm -f /tmp/.X0-lock
    # On a busy host a key's release can come late, and must not make it repeat.
    exec Xvfb :0 -screen 0 1280x800x24 -dpi 96 -nolisten tcp -noreset -s 0 -ardelay 1000
}

manager() {
    await has_screen
    # Or it would parse thousands of compose sequences whenever a key is lent.
    XCOMPOSEFILE=/dev/null exec openbox --config-file $settings/openbox.xml
}

panel() {
    await has_manager
    exec tint2 -c $settings/tint2rc
}

vnc() {
    await has_screen
    exec X0tigervnc -rfbport -1 -rfbunixpath $state/vnc -SecurityTypes None -AlwaysShared -AcceptSetDesktopSize=0 \
        -desktop Sandtree
}

novnc() {
    PYTHONPATH=/usr/local/lib/sandtree exec websockify --web /usr/share/novnc --file-only --unix-target $state/vnc \
        --auth-plugin sandtree_desktop.origin.SameOrigin 127.0.0.1:6080
}

jupyter() {
    JUPYTER_RUNTIME_DIR=$state/jupyter exec jupyter-lab --config $settings/jupyter.json
}

browser() {
    exec chromium --start-maximized about:blank
}

terminal() {
    exec xterm
}

# Comes back whenever it ends.
service() {
    while true; do
        ("$1") >"$state/$1.log" 2>&1
        sleep 1
    done
}

# Comes back unless it was closed. Chromium also ends well when it loses the screen.
window() {
    while true; do
        await has_manager
        read -r server </tmp/.X0-lock
        ("$1") >"$state/$1.log" 2>&1 && sleep 1 && kill -0 "$server" && return
        sleep 1
    done
}

case "$*" in
start)
    sudo install -d -m 700 -o user -g user $state || exit
    for name in screen manager panel vnc novnc jupyter; do
        service $name &
    done
    window browser &
    # Last, so that it is in front and has the keyboard.
    { await has_window --class chromium && window terminal; } &
    exec sandtree-code serve
    ;;
ready)
    await has_window --class xterm
    await has_window --class tint2
    await has_window --name 'about:blank'
    await test -S $state/vnc
    await answers 6080/
    await answers 8888/lab
    # These two are then in memory.
    sandtree-desktop screenshot >/dev/null && echo '[]' | sandtree-desktop input && exec sandtree-code ready python
    ;;
*)
    echo "usage: $0 start | ready" >&2
    exit 2
    ;;
esac
