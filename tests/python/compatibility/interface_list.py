"""The list of the public interface, and the rules by which it may grow.

An interface maps each name to its facts, such as "position 2" or "default -1". A parameter, flag or
field is named `owner(member)`. Names and facts may be added, but never removed or changed.
"""

from pathlib import Path

LIST = Path(__file__).with_name("interface.txt")
UPDATE_COMMAND = "build/venv-dev/bin/python tests/python/compatibility/update_list.py"
HEADER = "# The public interface. It only grows: see Compatibility in docs/contributing.md.\n"
SIZE_T_BYTES = 8


def read(path=LIST):
    lines = [line for line in path.read_text().splitlines() if not line.startswith("#")]
    entries = (line.split(": ", 1) for line in lines)
    return {name: facts.split("; ") for name, facts in entries}


def write(interface, path=LIST):
    lines = [f"{name}: {'; '.join(interface[name])}\n" for name in sorted(interface)]
    path.write_text(HEADER + "".join(lines))


def unlisted(listed, actual):
    """The names that have a fact which the list lacks."""
    return [name for name, facts in actual.items() if not set(facts) <= set(listed.get(name, []))]


def breaks(listed, actual):
    """One message for each way in which a program written against `listed` could fail."""
    found = []
    for name, facts in listed.items():
        if name not in actual:
            found.append(f"{name} is gone")
        elif not set(facts) <= set(actual[name]):
            found.append(f"{name} was {facts}, and is now {actual[name]}")
    for name, facts in actual.items():
        owner = name.partition("(")[0]
        if name in listed or owner not in listed:
            continue
        if not owner.startswith("c struct "):
            if not any(fact.startswith(("default ", "variadic")) for fact in facts):
                found.append(f"{name} is new, so it needs a default")
        elif "grows at the end" not in listed[owner]:
            found.append(f"{name} is new, but this struct can't grow")
        elif _number(facts, "offset") < _struct_size(listed, owner):
            found.append(f"{name} is new, but lies within the listed struct or its padding")
    return found


def _number(facts, label):
    return next(int(fact.split()[1]) for fact in facts if fact.startswith(f"{label} "))


def _struct_size(interface, struct):
    """Includes the padding at the end, where an older program may leave any bytes."""
    fields = [facts for name, facts in interface.items() if name.startswith(f"{struct}(")]
    end = max(_number(facts, "offset") + _number(facts, "size") for facts in fields)
    return end + -end % SIZE_T_BYTES
