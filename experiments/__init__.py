"""The experiments behind train.py's commands. They are here to be read, and their names are not public.

One script for each experiment. Its run() takes the command's flags, and its describe() gives the text to print.

    mazes             §5.1, Figures 4 and 5       sweep        ours: mazes under many biases
    theorems          App. B to D, exactly        maze_oracle  ours: mazes with the exact Bayes agent
    figure3           GPTs on chained parity      own_data     ours: calibrating a user's transcripts
    chat_models       §5.2                        claims       ours: a verdict on each of the paper's results
    one_conversation  Figure 12

What they share:

    arms         the ways to hold a conversation   maze_sets    drawing the mazes to train, calibrate and score on
    networks     a trained network as a speaker    kept_models  its file
    rows         the rows of results.json          tables       those rows as text
    parity_rows  both of these, for parity         figures      those rows as pictures
    output       the folder of a run               randomness   one random stream for each purpose
    devices      GPUs and several processes        memory       refusing sizes that cannot fit
"""
