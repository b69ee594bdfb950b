collect_ignore = ["fake_device.py", "device_smoke.py"]  # importing them registers a device for the whole process
