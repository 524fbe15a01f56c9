"""The built-in policy losses, one in each module. `marl.plugins.losses` lists them."""
