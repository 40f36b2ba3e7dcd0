"""P7, from the rows that the databases acknowledged and the rows that each of their pods held at the end."""


def none_is_lost(database):
    held = {pod: set(rows) for pod, rows in database["held"].items()}
    for row, time in database["acknowledged"]:
        lacking = [pod for pod, rows in held.items() if row not in rows] if held else ["any pod"]
        yield (
            "acknowledged writes",
            lacking and f"row {row}, acknowledged at {time:.3f}, is not on {', '.join(lacking)}",
        )
