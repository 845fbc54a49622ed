"""The stages that DAGs are made of. `pipeline` finds them only through `_target_`."""
