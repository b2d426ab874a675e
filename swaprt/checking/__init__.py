"""`pipe.check`: a step of the split model, compared with the unsplit model's."""
