"""What the detector and the microscope add to a scan, measured from the scan itself."""
