#!/bin/sh
# Runs as root inside the image, after base's.
set -eu

# The compiler starts sooner from an archive of its own classes.
folder=$(mktemp -d)
cat >"$folder/Main.java" <<'END'
import java.util.*;

public class Main {
    record Pair(String name, int count) {}

    public static void main(String[] arguments) throws Exception {
        var pairs = new ArrayList<Pair>(List.of(new Pair("a", 1)));
        for (Pair pair : pairs) System.out.println(pair.name() + pair.count());
        pairs.stream().map(pair -> pair.count() + 1).forEach(System.out::println);
    }
}
END
javac -J-XX:+UseSerialGC -J-XX:ArchiveClassesAtExit=/var/cache/javac.jsa -proc:none "$folder/Main.java"
rm -rf "$folder"
