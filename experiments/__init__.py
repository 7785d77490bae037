"""The experiments behind train.py's commands. They are here to be read, and none of their names is public.

Start with mazes.py. Each experiment has Settings with presets, run() to get results, and describe() to print them.
A comment that starts with "ours" marks something that we added to the paper.

Mazes with trained networks (§5.1, Figures 4 and 5)
    mazes.py             trains the agents, lets them talk under each condition, and scores them
    maze_settings.py     declares the flags and presets of the maze and sweep commands
    maze_sets.py         draws the mazes for training, calibrating and scoring
    maze_report.py       describes the results, and writes the transcripts
    maze_oracle.py       plays exact Bayes agents on small mazes (ours)
    sweep.py             repeats the experiment under many biases (ours)

Training a network
    learner.py           trains a fresh network for each round
    encoders.py          turns a view and a message into a network's input
    model_files.py       saves the networks, reuses them, and resumes stopped training
    fingerprints.py      hashes the running code, so that a saved file is reused only by the same code
    devices.py           chooses the CPU or a GPU, and connects torchrun's processes

The theory (§3, §4, App. B to D, Figure 3)
    chained_parity.py    measures the warm-up and chained parity, and compares them with the theorems
    world_table.py       lists the messages in every world of a small task

Mazes with chat models (§5.2, Figures 7, 8 and 10)
    chat.py              lets chat models talk about mazes, and scores them
    chat_calibrators.py  saves and reuses the calibrators of a chat run

Calibrating a user's own log (ours)
    own_data.py          runs the calibrate command
    log_files.py         splits a CSV or JSON Lines file into rows
    log_columns.py       works out what each column means
    transcripts.py       checks the rows, and turns them into conversations
    log_scores.py        scores each round, and judges whether a calibrator helps
    bias_tests.py        estimates c and λ, and tests whether to trust the estimate (the llm command uses it too)
    deployment.py        stores and applies the calibrator files
    log_report.py        describes the findings

Looking at results
    claims.py            gives a verdict on each result of the paper that needs no chat model (ours)
    show.py              shows one conversation of a finished run (Figure 12)
    figures.py           draws the plots

Shared by the experiments
    arms.py              defines the conditions of an experiment, which the code calls arms, and scores them
    settings.py          declares a setting and its flag, and holds the settings for training
    runs.py              writes and reads a run's folder and its results.json
    printing.py          formats progress lines, tables and summaries
    migrate.py           converts the files that releases 1.0 to 1.2 stored
"""
