"""spconv's sparse tensor and its `indice_dict`, which the tracer and the layers share."""
