"""Which columns of a table hold which field."""

import re
from collections import defaultdict
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

ALIASES = {
    "observations": "obs observation observations",
    "next_observations": "next_obs next_observation next_observations new_obs",
    "actions": "action actions",
    "action_masks": "action_mask action_masks",
    "next_action_masks": "next_action_mask next_action_masks",
    "rewards": "reward rewards",
    "probabilities": "probability probabilities action_probability action_probabilities action_prob propensity",
    "terminations": "terminated termination terminations terminal terminals",
    "truncations": "truncated truncation truncations timeout timeouts",
    "episode": "episode episode_id",
    "step": "step",
}
VECTORS = ("observations", "next_observations", "actions", "action_masks", "next_action_masks")
FLAGS = ("terminations", "truncations")
_FIELD_OF = {alias: field for field, aliases in ALIASES.items() for alias in aliases.split()}
#: Read only where no column is named for the observation.
_STATES = dict.fromkeys(("state", "states"), "observations")
_STATES |= dict.fromkeys(("next_state", "next_states", "new_state"), "next_observations")
_FIELD_OR_STATE = _FIELD_OF | _STATES
_NAME = re.compile(rf"({'|'.join(sorted(_FIELD_OR_STATE, key=len, reverse=True))})(?:_?(\d{{1,9}})|_(.+))?")
#: A field's one column, or the list of its parts.
Columns = dict[str, int | list[int]]


def _plain(heading: str) -> str:
    """In lower case with underscores, without a unit in brackets, and with any "next" first."""
    heading = re.sub(r"(?<=[a-z])(?=[A-Z])|\s[(\[]\D*[)\]]\s*$", " ", heading)
    return "_".join(sorted(re.findall(r"[^\W_]+", heading.lower()), key=lambda word: word != "next"))


def _named(heading: str, names: Mapping[str, str]) -> tuple[str | None, int | str | None]:
    """The field, and the number or the name of the part."""
    match = _NAME.fullmatch(_plain(heading))
    if match is None or match[1] not in names or (match[3] and names[match[1]] not in VECTORS):
        return None, None
    return names[match[1]], int(match[2]) if match[2] else match[3]


def _place(name: str, header: list[str]) -> int | None:
    for spell in (str.strip, _plain):
        if places := [place for place, heading in enumerate(header) if spell(heading) == spell(name)]:
            if len(places) > 1:
                raise ValueError(f"the column {name!r} appears twice")
            return places[0]
    return None


def _listed(names: Any) -> list[str]:
    return (
        []
        if names is None
        else list(map(str, names))
        if hasattr(names, "__iter__") and names != str(names)
        else [str(names)]
    )


def by_field(columns: Mapping[str, Any]) -> dict[str, Any]:
    """A user's `columns=`, under our names for the fields."""
    if not isinstance(columns, Mapping) or not columns.keys() <= _FIELD_OR_STATE.keys():
        keys = ", ".join(aliases.split()[0] for aliases in ALIASES.values())
        raise ValueError(f"columns= must be a dict with keys among {keys}, not {columns!r}")
    given = {_FIELD_OR_STATE[key]: names for key, names in columns.items()}
    if len(given) < len(columns):
        raise ValueError(f"columns= gives a field twice: {list(columns)}")
    return {
        field: names if names is None or isinstance(names, str) else _listed(names) for field, names in given.items()
    }


def fields_in(header: list[str], given: Mapping[str, Any]) -> set[str | None]:
    """The fields that a line would name, if it were the header."""
    plain = set(map(_plain, header))
    chosen = {field for field, names in given.items() if not plain.isdisjoint(map(_plain, _listed(names)))}
    return ({_named(heading, _FIELD_OR_STATE)[0] for heading in header} | chosen) - {None}


def _in_order(field: str, parts: dict[Any, int], observed: dict[Any, int]) -> int | list[int]:
    if field == "actions" and None in parts:  # Such as action_name, beside the action.
        parts = {part: place for part, place in parts.items() if not isinstance(part, str)}
    if list(parts) == [None]:
        return parts[None]
    if all(isinstance(part, str) for part in parts):
        if field == "next_observations" and observed and parts.keys() != observed.keys():
            raise ValueError("the columns of next_obs must be named after those of obs")
        return [parts[part] for part in (observed or parts if field == "next_observations" else parts)]
    numbered = all(isinstance(part, int) for part in parts) and max(parts) - min(parts) < len(parts)
    if not numbered or (len(parts) > 1 and field not in VECTORS):
        raise ValueError(f"the columns of {field} must be one, or for a vector all named or numbered without a gap")
    return [parts[part] for part in sorted(parts)]


def find(header: list[str], given: Mapping[str, Any]) -> Columns:
    """The columns that are `given`, and by their headings those of the other fields."""
    columns: Columns = {}
    rest = dict(enumerate(header))
    for field, names in given.items():
        places: list[Any] = [_place(name, header) for name in _listed(names)]
        if None in places:
            raise ValueError(f"there is no column {_listed(names)[places.index(None)]!r}")
        if len(places) > 1 and field in ("rewards", "probabilities", "step"):
            raise ValueError(f"{field} must be one column, not {names}")
        if places:
            columns[field] = places[0] if isinstance(names, str) else places
        rest = {place: heading for place, heading in rest.items() if place not in places}

    has_obs = any(_named(heading, _FIELD_OF)[0] == "observations" for heading in rest.values())
    found: dict[str, dict[Any, int]] = defaultdict(dict)
    unknown = []
    for place, heading in rest.items():
        name, part = _named(heading, _FIELD_OF if has_obs else _FIELD_OR_STATE)
        if name is None:
            unknown.append(heading)
        elif name not in given and found[name].setdefault(part, place) != place:
            raise ValueError(f"the column {heading!r} appears twice")
    columns |= {field: _in_order(field, parts, found.get("observations", {})) for field, parts in found.items()}

    for heading in unknown:
        name = _plain(heading).rstrip("_0123456789")
        if name in ("done", "dones") and "terminations" not in given and not columns.keys() >= set(FLAGS):
            raise ValueError(
                f"the column {heading!r} is ambiguous: call it terminated, or truncated for a time limit, "
                f"or pass columns=dict(terminated={heading!r})"
            )
        for guess in get_close_matches(name, _FIELD_OF, 1, 0.8):
            if (field := _FIELD_OF[guess]) not in given and not isinstance(columns.get(field), int):
                raise ValueError(f"the column {heading!r} is unknown. Did you mean {guess}, or {guess}_0 and so on?")
    if missing := [ALIASES[field].split()[0] for field in ("observations", "actions") if field not in columns]:
        raise ValueError(f"there is no header with {' and '.join(missing)} columns")
    return columns
