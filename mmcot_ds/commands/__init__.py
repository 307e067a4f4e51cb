"""The commands of `mmcot-ds`, each in a module or a folder of its own."""
