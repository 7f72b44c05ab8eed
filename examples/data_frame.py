"""Load a data frame once. It comes back after a rollback, and a fork has it too."""

from sandtree import Client

with Client() as client, client.create("python") as box:
    box.run_code("import pandas as pd; sales = pd.DataFrame({'city': ['Oslo', 'Lima'], 'units': [3, 4]})", check=True)
    loaded = box.snapshot(temporary=True)

    print("Dropped:", box.run_code("del sales; sales").error.name)
    box.rollback(loaded)
    print("Rolled back:", box.run_code("sales").result.table.rows)

    with box.fork()[0] as child:
        print("The fork counts:", child.run_code("int(sales.units.sum())").text)
