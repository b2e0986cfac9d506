"""Arrays in their stored type: data sets, and the streams that cut them into tasks."""
