"""One model on one set, photo by photo and class by class."""
