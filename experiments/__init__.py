"""The experiments behind train.py's commands. They are here to be read, and their names are not public.

A script for each command. Its run() takes the command's flags, and its describe() gives the text to print.

    mazes           §5.1, Figures 4 and 5            sweep     ours: mazes under many biases
    chained_parity  §3 and §4, by the next two       own_data  ours: calibrating a user's transcripts
    chat_models     §5.2                             claims    ours: a verdict on each of the paper's results

Experiments that those scripts, or train.py, call:

    theorems          App. B to D, exactly           figure3      GPTs on chained parity
    one_conversation  Figure 12                      maze_oracle  ours: mazes with the exact Bayes agent

What they share:

    arms          the ways to hold a conversation     maze_sets        the mazes to train, calibrate and score on
    networks      a trained network as a speaker      maze_networks    what each network reads of a maze
    saved_models  a trained network's file            chat_log         the transcripts of a chat run
    rows          the rows of results.json            tables           those rows as text
    parity_rows   both of these, for parity           figures          those rows as pictures
    folders       the folder of a run                 figure12         one conversation as a picture
    configs       a run's flags, as they are stored   output           news on standard error
    deployment    the rule for deploy.json            own_data_report  what the calibrate command prints
    devices       GPUs and several processes          memory           refusing sizes that cannot fit
    training      how one network is trained          cores            a piece of the work for each core
    randomness    one random stream for each purpose  chat_cost        llm --dry-run
"""
