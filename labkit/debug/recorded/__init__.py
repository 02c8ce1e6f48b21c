"""Jobs that torchrun runs: each rank writes to a folder, and a report reads that folder.

in each rank                                   anywhere, during the job or after it

commands   `labkit record` runs the script     commands   `labkit report` prints
writer     keeps this process's files    -->   folder     sorts the files into attempts, on one clock
                            (files)            causes     says what went wrong in one attempt
"""
