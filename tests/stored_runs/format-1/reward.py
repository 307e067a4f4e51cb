def even(completion_ids):
    return [float(sum(ids) % 2 == 0) for ids in completion_ids]
