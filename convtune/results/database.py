"""Trials, winners and baselines in SQLite. Every write is a transaction of its own."""

import functools
import json
import sqlite3
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from convtune.formats import read_case, write_config
from convtune.problem import Problem
from convtune.results.connection import DatabaseFile
from convtune.results.records import Place, StoredTrial, Winner
from convtune.trial import Fault, Status, Trial

_AT_PLACE = "problem = ? AND device = ? AND toolchain = ?"
_TRIAL_KEY = ("problem", "device", "toolchain", "solver", "source", "perf_config")


class Database:
    def __init__(self, path: Path) -> None:
        self.file = DatabaseFile(path)

    def trials(self, place: Place) -> list[StoredTrial]:
        rows = self.file.select(f"SELECT * FROM trials WHERE {_AT_PLACE} ORDER BY rowid", *place)
        return [self.read_trial(row) for row in rows]

    def winners(self, problem: str) -> list[Winner]:
        """A problem's winners, on any device and stale or not, fastest first."""
        rows = self.file.select(
            f"SELECT trials.*, rivals FROM winners JOIN trials USING ({', '.join(_TRIAL_KEY)})"
            " WHERE problem = ? AND status = 'pass' ORDER BY time_us",
            problem,
        )
        return [Winner(self.read_trial(row), self._read_json(row["rivals"])) for row in rows]

    def save_trial(self, stored: StoredTrial) -> None:
        """Replaces the config's row, unless that would clear a config that was once wrong."""
        row = _trial_row(stored)
        key = [row[column] for column in _TRIAL_KEY]
        with self.file.transaction() as connection:
            match = " AND ".join(f"{column} = ?" for column in _TRIAL_KEY)
            if old := connection.execute(f"SELECT * FROM trials WHERE {match}", key).fetchone():
                row = dict(old) if old["status"] == Status.WRONG != row["status"] else row
                row["is_default"] = old["is_default"] or stored.is_default
                row["is_from_search"] = old["is_from_search"] or stored.is_from_search
            insert(connection, "trials", row)

    def save_winner(self, winner: Winner, replaces: Iterable[str] = ()) -> None:
        """`replaces` names the other solvers whose winners at this place go."""
        place, trial = winner.stored.place, winner.stored.trial
        row = {
            **place._asdict(),
            "solver": trial.solver,
            "source": winner.stored.source,
            "perf_config": write_config(trial.perf_config),
            "rivals": json.dumps(winner.rivals, sort_keys=True),
            "recorded_at": _now(),
        }
        with self.file.transaction() as connection:
            for solver in replaces:
                query = f"DELETE FROM winners WHERE {_AT_PLACE} AND solver = ?"
                connection.execute(query, (*place, solver))
            insert(connection, "winners", row)

    def save_baseline(self, place: Place, time_us: float, noise_us: float | None) -> None:
        row = {**place._asdict(), "time_us": time_us, "noise_us": noise_us, "recorded_at": _now()}
        with self.file.transaction() as connection:
            insert(connection, "baselines", row)

    def clean(self, place: Place, solvers: Iterable[str]) -> None:
        """Forgets some solvers' winners and trials. A config that was wrong stays barred."""
        if not self.file.path.exists():
            return
        theirs = f"{_AT_PLACE} AND solver = ?"
        with self.file.transaction() as connection:
            for key in ((*place, solver) for solver in solvers):
                connection.execute(f"DELETE FROM winners WHERE {theirs}", key)
                connection.execute(f"DELETE FROM trials WHERE {theirs} AND status != 'wrong'", key)

    def read_trial(self, row: sqlite3.Row) -> StoredTrial:
        try:
            trial = Trial(
                _problem(row["problem"]),
                row["conv_config"],
                row["solver"],
                self._read_json(row["config"]),
                Status(row["status"]),
                Fault(row["fault"]) if row["fault"] else None,
                row["detail"],
                row["time_us"],
                row["repro"],
                int(row["seed"]),
                row["noise_us"],
                row["launches"],
                row["error_map"],
            )
        except (ValueError, TypeError) as error:
            raise self.file.error(f"a trial in it is damaged ({error})") from None
        place = Place(row["problem"], row["device"], row["toolchain"])
        flags = bool(row["is_default"]), bool(row["is_from_search"])
        return StoredTrial(place, row["source"], trial, *flags)

    def _read_json(self, text: str) -> dict[str, Any]:
        try:
            return dict(json.loads(text))
        except (ValueError, TypeError) as error:
            raise self.file.error(f"a row in it is damaged ({error})") from None


def insert(connection: sqlite3.Connection, table: str, row: Mapping[str, Any]) -> None:
    """`table` and the row's keys are the schema's own names, never a user's text."""
    marks = ", ".join("?" * len(row))
    query = f"INSERT OR REPLACE INTO {table} ({', '.join(row)}) VALUES ({marks})"
    connection.execute(query, [_storable(value) for value in row.values()])


def _storable(value: object) -> object:
    """A file name that is not UTF-8 reaches Python with surrogates, which SQLite refuses."""
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value


def _trial_row(stored: StoredTrial) -> dict[str, Any]:
    trial = stored.trial
    return {
        **stored.place._asdict(),
        **trial.to_json(),
        "source": stored.source,
        "perf_config": write_config(trial.perf_config),
        "config": json.dumps(dict(trial.perf_config)),
        "seed": str(trial.seed),
        "error_map": trial.error_map,
        "is_default": stored.is_default,
        "is_from_search": stored.is_from_search,
        "recorded_at": _now(),
    }


@functools.lru_cache(maxsize=256)
def _problem(text: str) -> Problem:
    return read_case(text).problem


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="microseconds")
