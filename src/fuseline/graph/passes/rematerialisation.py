"""Keep a live value as the operations that make it, when those read far less than it would take to store.

A recipe is carried into the next log, so a named N x N intermediate costs no memory unless something
reads it whole. Its ingredients are stored, and no write in place may replace them.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from fuseline.graph.ir.signature import Kind
from fuseline.graph.ir.values import Graph, Value

EXPANSION = 8  # a value expands if it is this many times larger than what it reads
LARGE = 1 << 16  # elements; storing less is cheaper than carrying it
_MAX_STEPS = 64  # over all recipes, since each flush records them again
_MAX_COST = 128


@dataclass
class Recipe:
    steps: set[Value]
    ingredients: set[Value]


def _recipe(graph: Graph, root: Value, room: int) -> Recipe | None:
    recipe, waiting = Recipe(set(), set()), [root]
    while waiting and len(recipe.steps) <= room:
        value = waiting.pop()
        if value in graph.recorded and value.view.size * EXPANSION > root.view.size:
            if value not in recipe.steps:
                recipe.steps.add(value)
                waiting += graph.recorded[value]
        elif value.kind not in (Kind.SCALAR, Kind.POSITION):
            recipe.ingredients.add(value)
            if sum(ingredient.view.size for ingredient in recipe.ingredients) * EXPANSION > root.view.size:
                return None
    return recipe if len(recipe.steps) <= room and sum(step.op.cost for step in recipe.steps) <= _MAX_COST else None


def choose_recipes(graph: Graph, candidates: Iterable[Value]) -> dict[Value, Recipe]:
    replacing = {value.old: value for value in graph.values if value.kind is Kind.WRITE}
    recipes: dict[Value, Recipe] = {}
    steps: set[Value] = set()
    for value in candidates:
        recipe = _recipe(graph, value, _MAX_STEPS) if value in graph.recorded and value.view.size >= LARGE else None
        if recipe is None or len(steps | recipe.steps) > _MAX_STEPS:
            continue
        writes = [replacing[ingredient] for ingredient in recipe.ingredients if ingredient in replacing]
        if all(write.kind is Kind.JOIN or write.rewrite_as_join() for write in writes):
            recipes[value] = recipe
            steps |= recipe.steps
    return recipes
