def say(row):
    return row if isinstance(row, str) else row["prompt"]
