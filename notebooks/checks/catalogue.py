"""Every exercise, by worksheet and by name."""

from . import collectives_and_ddp, find_the_bug, scale, shared_memory

WORKSHEETS = {
    "1_shared_memory": shared_memory.EXERCISES,
    "2_collectives_and_ddp": collectives_and_ddp.EXERCISES,
    "3_find_the_bug": find_the_bug.EXERCISES,
    "4_scale": scale.EXERCISES,
}
EXERCISES = {exercise.name: exercise for exercises in WORKSHEETS.values() for exercise in exercises}
SHEET_OF = {exercise.name: sheet for sheet, exercises in WORKSHEETS.items() for exercise in exercises}
