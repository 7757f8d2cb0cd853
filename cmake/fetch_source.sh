#!/bin/sh
# Usage: fetch_source.sh DEST GIT_URL GIT_TAG APT_SOURCE_PACKAGE
# Puts a dependency's source in DEST. Networks that only reach a distribution mirror get the
# distribution's source package. Needs no root and leaves the system's apt state alone.
set -eu
dest=$1 url=$2 tag=$3 package=$4
work=$dest.partial
rm -rf "$work"
mkdir -p "$work/lists/partial" "$work/parts" "$work/src"
cd "$work"

from_apt() {
  cat /etc/apt/sources.list /etc/apt/sources.list.d/*.list 2>/dev/null |
    sed -n 's/^deb /deb-src /p' >sources.list
  for file in /etc/apt/sources.list.d/*.sources; do
    [ ! -f "$file" ] || sed 's/^Types:.*/Types: deb-src/' "$file" >"parts/${file##*/}"
  done
  set -- -qq -o Dir::State::Lists="$work/lists" -o Dir::Cache="$work" \
    -o Dir::Etc::SourceList="$work/sources.list" -o Dir::Etc::SourceParts="$work/parts" \
    -o APT::Sandbox::User="$(id -un)" -o Acquire::Retries=0
  # Third-party repositories often carry no sources; only the download has to succeed.
  apt-get "$@" update >update.log 2>&1 || true
  if apt-get "$@" source --download-only "$package"; then
    dpkg-source --no-check -x ./*.dsc src/tree >/dev/null
  else
    # A mirror may lack the distribution's patches, and the original will do.
    mkdir src/tree
    tar -xf ./*.orig.tar.* -C src/tree --strip-components=1
  fi
}

if ! GIT_TERMINAL_PROMPT=0 timeout 120 git clone -q --depth 1 -b "$tag" "$url" src/tree 2>git.log; then
  rm -rf src/tree
  from_apt
fi
mv src/tree "$dest"
rm -rf "$work"
