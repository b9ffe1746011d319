"""Adds what is newly public to the list. Refuses if anything listed was removed or changed."""

import argparse
import sys
from pathlib import Path

import c_interface
import interface_list
import python_interface

ROOT = Path(__file__).resolve().parents[3]


def update(path, listed, actual):
    breaks = interface_list.breaks(listed, actual)
    if breaks:
        sys.exit("\n".join([f"{path} is unchanged, because compatibility is broken:", *breaks]))
    interface_list.write(actual, path)
    for name in sorted(interface_list.unlisted(listed, actual)):
        print(f"added {name}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tree", type=Path, default=ROOT, help="a built checkout (default: this)")
    parser.add_argument("--library", type=Path, help="libtransduct.so (default: the tree's)")
    parser.add_argument("--list", type=Path, default=interface_list.LIST, help="the file to add to")
    arguments = parser.parse_args()
    sys.path.insert(0, str(arguments.tree / "python"))
    listed = interface_list.read(arguments.list) if arguments.list.exists() else {}
    exported = c_interface.exported_symbols(
        arguments.library or c_interface.find_library(arguments.tree)
    )
    actual = c_interface.describe(arguments.tree / "include", exported)
    update(arguments.list, listed, actual | python_interface.describe(listed))


if __name__ == "__main__":
    main()
