"""The shipped experiments. Installed as `bcl_jax.configs`."""
