#!/bin/sh
# Usage: bundle_libraries.sh OBJECT FOLDER NAME...
# Copies the named libraries that OBJECT loads into FOLDER, with their licences where Debian keeps them.
set -eu
object=$1
folder=$2
shift 2

for name in "$@"; do
    library=$(ldd "$object" | awk -v start="$name.so" 'index($1, start) == 1 { print $3 }')
    install -m 755 "$library" "$folder"
    for licence in /usr/share/doc/"$name"[0-9]/copyright; do
        if [ -f "$licence" ]; then
            install -m 644 "$licence" "$folder/$name.copyright"
        fi
    done
done
