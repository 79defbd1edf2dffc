"""The public scripts that public_scripts.py runs, and every change that it makes to each.

The scripts stay in their authors' repositories. An entry changes no algorithm: it sets sizes and seeds, and leaves out
statements that need a window, a download, LaTeX or a library that the computation does not use. More entries
are in public_fresh.py.

A script has a tolerance of its own only if it amplifies rounding. The comment beside it gives the error between two
runs on NumPy, one of them with no AVX (NPY_DISABLE_CPU_FEATURES) and with OPENBLAS_CORETYPE=Nehalem.
"""

import public_fresh
from public_entry import SEABORN, Script


def mocz(subject, name, saved, **settings):
    path = f"pmocz+{name}-python/{name}.py"
    return Script(f"Philip Mocz; {subject}", path, saved, within="main", settings=settings)


def rougier(subject, name, saved, **options):
    path, live = f"rougier+from-python-to-numpy/code/{name}.py", ("FuncAnimation(", "animation.save(")
    return Script(f"Nicolas Rougier; {subject}", path, saved, skip=live, **options)


def cavity(**settings):
    about, path = "Lorena Barba; fluids", "barbagroup+CFDPython/lessons/14_Step_11.ipynb"
    return Script(about, path, "u, v, p", cells=(0, 1, 2, 3, 4, 7, 8), settings=settings)


STEPS = "for frame in range({}): update(frame)"
# Numba has a generator of its own, which only compiled code can seed.
SEED_NUMBA = "import numba\n@numba.njit\ndef seed_numba(): numpy.random.seed(1)\nseed_numba()"
# The positions and velocities of 216 atoms, in the file that the script starts from.
WRITE_LATTICE = (
    "atoms = numpy.c_[numpy.indices((6, 6, 6)).reshape(3, -1).T * 1.1, numpy.random.randn(216, 3)]\n"
    "numpy.savetxt('cnf.inp', atoms, header='216\\n6.6', comments='')"
)
ALIGN = (
    "genes = [''.join(bases) for bases in numpy.random.choice(list('ACGT'), (2, 1000))]\n"
    "pair = SmithWatermanLinear(*genes, 1, -2, 2)\npair.sequence_alignment()"
)
COOKBOOK, HANDBOOK = "ipython-books+cookbook-2nd-code/", "jakevdp+PythonDataScienceHandbook/notebooks/"

SCRIPTS = {
    # NumPy and plots alone.
    "lattice_boltzmann": mocz("fluids", "latticeboltzmann", "F", Nt=1000, plotRealTime=False),
    "nbody": mocz("gravity", "nbody", "KE_save[:200]", plotRealTime=False),
    "nbody_1000": mocz("gravity", "nbody", "pos", N=1000, tEnd=0.8, plotRealTime=False),
    "mcmc": mocz("exoplanets", "mcmc", "theta", Nburnin=200),
    "gray_scott": rougier("reaction and diffusion", "gray_scott", "V", then=STEPS.format(400)),
    "boids": rougier(
        "flocking",
        "boid_numpy",
        "collection._path.vertices",
        then=STEPS.format(20),
        tolerance=1e-4,  # These are float64 copies of a float32 state: 8e-7.
    ),
    "smoke": rougier("fluids", "smoke_1", "dens, u", then=STEPS.format(200), beside=("code/smoke_solver.py",)),
    # One count in a thousand depends on whether complex products use fused multiply-adds, in NumPy too.
    "mandelbrot": rougier(
        "fractals", "mandelbrot_numpy_2", "n", then="z, n = mandelbrot(-2.25, 0.75, -1.25, 1.25, 2400, 2000, 200)"
    ),
    "cavity": cavity(),
    "cavity_257": cavity(nx=257, ny=257, dt=1e-4),
    "shallow_water": Script(
        "jostbr; oceanography",
        "jostbr+shallow-water/swe.py",
        "eta_n, u_n, v_n, eta_list[::10], hm_sample, ts_sample",
        settings={"max_time_step": 3000},
        skip=("viz_tools",),
    ),
    "seismic_waves": Script(
        "Heiner Igel; seismology",
        "heinerigel+coursera/Notebooks4Coursera/W5/W5_ps_fourier_acoustic_2d.ipynb",
        "sp, ap",
        cells=tuple(range(6)),
        settings={"nt": 60},
        skip=("matplotlib.use(",),
        beside=("Notebooks4Coursera/W5/ricker.py",),
    ),
    "poisson_fft": Script(
        "Michael Zingale; astrophysical fluids",
        "zingale+hydro_examples/elliptic/poisson_fft.py",
        "fsolution",
        within="doit",
        settings={"N": [16, 64, 256, 1024]},
    ),
    "american_put": Script(
        "Yves Hilpisch; option pricing",
        "yhilpisch+dawp/python36/07_amo/LSM_primal_valuation.py",
        "S[-1], V, V0",
        settings={"I": 200_000},
    ),
    # pandas.
    "commissions": Script(
        "Chris Moffitt; sales forecasts; pandas",
        "chris1610+pbpython/notebooks/Monte_Carlo_Simulation.ipynb",
        "results_df, df, df.describe(), sales_target",
        cells=(*range(20), 21, 22),
        settings={"num_reps": 10_000, "num_simulations": 300},
        skip=SEABORN,
    ),
    "births": Script(
        "Jake VanderPlas; demography; pandas",
        HANDBOOK + "03.09-Pivot-Tables.ipynb",
        "quartiles, births['births'], births.index, births_by_date",
        cells=(0, *range(10, 22)),
        skip=(*SEABORN, "plt.style.use("),
        beside=("notebooks/data",),
    ),
    # SciPy's solvers.
    "allen_cahn": Script(
        "William Gilpin; phase separation; solve_ivp",
        "williamgilpin+cphy/hw/pde_turing.ipynb",
        "tpts, sol[::40]",
        cells=(0, 3),
        first="from allencahn import AllenCahn",  # The notebook downloads this module.
        beside=("hw/solutions/allencahn.py",),
        tolerance=1e-5,  # The solver chooses its steps from the values: 1e-7.
    ),
    "wilberforce": Script(
        "Christian Hill; mechanics; solve_ivp",
        "scipython+scipython-maths/wilberforce_pendulum/wilberforce.py",
        "z, theta, soln.t",
        settings={"tmax": 400},
        replace={"2000": "20000"},
        skip=("rc(",),
        tolerance=1e-8,  # The solver chooses its steps from the values: 8e-11.
    ),
    "kuramoto": Script(
        "Fabrizio Damicelli; coupled oscillators; odeint, NetworkX",
        "fabridamicelli+kuramoto/examples/readme_example.ipynb",
        "act_mat",
        cells=tuple(range(6)),
        replace={"n=100": "n=300"},
        skip=SEABORN,
        beside=("kuramoto",),
    ),
    "solitons": Script(
        "Steven Brunton and Nathan Kutz; reduced models; odeint",
        "dynamicslab+databook_python/CH11/CH11_SEC03_1_NonlinearSchrodinger.ipynb",
        "usol, u2sol, S, S2",
        cells=tuple(range(10)),
        tolerance=1e-3,  # The solver chooses its steps and its method from the values: 1e-5.
    ),
    "springs": Script(
        "Cyrille Rossant; statics; scipy.optimize",
        COOKBOOK + "chapter09_numoptim/04_energy.ipynb",
        "P1",
        cells=tuple(range(14)),
        tolerance=1e-7,  # The search amplifies the order of a sum. With the energy summed by columns, in NumPy: 6e-9.
    ),
    "robust_means": Script(
        "astroML; statistics for astronomy; scipy.optimize, scipy.stats",
        "astroML+astroML_figures/book_figures/chapter3/fig_cauchy_median_mean.py",
        "mean, median, mean_mixture[1:], mean_iter",
        skip=("setup_text_plots", "plot(Nrange, mean_mixture"),  # NumPy now refuses that curve's ragged list.
    ),
    "topology": Script(
        "Arjen Deetman; structural design; scipy.sparse",
        "arjendeetman+TopOpt-MMA-Python/src/topopt.py",
        "xPhys, u, edofMat, free",
        within="main",
        settings={"xsolv": 0},
        replace={"loop<2000": "loop<15"},
        skip=("mmapy",),  # Only the other optimiser needs it.
        tolerance=1e-6,  # Solid and void differ in stiffness by nine orders: 6e-9.
    ),
    "stable_fluids": Script(
        "Felix Koehler; computer graphics; scipy.sparse.linalg with callbacks, scipy.interpolate",
        "Ceyron+machine-learning-and-simulation/english/simulation_scripts/stable_fluids_python_simple.py",
        "velocities_prev, pressure",
        within="main",
        settings={"N_POINTS": 71, "N_TIME_STEPS": 10},
        replace={"cmr.redshift": "'RdBu'"},
        skip=("import cmasher",),
    ),
    # scikit-learn.
    "svm": Script(
        "Cyrille Rossant; classification; scikit-learn",
        COOKBOOK + "chapter08_ml/05_svm.ipynb",
        "Z",
        within="plot_decision_function",
        cells=tuple(range(7)),
    ),
    "palette": Script(
        "Jake VanderPlas; image compression; scikit-learn",
        HANDBOOK + "05.11-K-Means.ipynb",
        "china_recolored, kmeans.labels_",
        cells=(0, *range(17, 24)),
        skip=("plt.style.use(",),
    ),
    "segmentation": Script(
        "Scientific Python Lectures; image analysis; scikit-learn, scipy.ndimage",
        "scipy-lectures+scientific-python-lectures/advanced/image_processing/examples/plot_GMM.py",
        "img, hist, threshold, binary_img",
        settings={"l": 768},
    ),
    # Animations.
    "forest_fire": Script(
        "Christian Hill; ecology; FuncAnimation",
        "scipython+scipython-maths/forest_fire/forest_fire.py",
        "animate.X",
        frames=30,
    ),
    "double_slit": Script(
        "Arturo Mena López; quantum mechanics; FuncAnimation, scipy.sparse",
        "artmenlope+double-slit-2d-schrodinger/doubleSlit_HW_CN.py",
        "psis, mod_psis",
        settings={"L": 3.5, "Nt": 30},
        frames=30,
    ),
    # Numba.
    "ising": Script(
        "soanagno; magnetism; Numba, FuncAnimation",
        "soanagno+ising-model-numba/code.py",
        "frames, numpy.random.rand(4)",  # The next draws show that the runs without Numba drew as many as on NumPy.
        within="main",
        settings={"sizes": [16]},
        first=SEED_NUMBA,
        frames=10,
    ),
    "wave_stencil": Script(
        "Numba's examples; waves; Numba's parallel stencils, FuncAnimation",
        "numba+numba-examples/legacy/wave-2d/wave_2d_pa_demo.py",
        "state.p, state.c",
        within="wave2d",
        frames=20,
    ),
    "potential": Script(
        "Luke Polson; electrostatics; Numba with signatures",
        "lukepolson+youtube_channel/Python Metaphysics Series/vid8.ipynb",
        "potential, fixed_bool, E_mag",
        cells=(*range(12), 16, 17),
        replace={"n_iter=10000": "n_iter=1000"},
        skip=("skimage",),  # Only the cells that are left out need it.
    ),
    # multiprocessing.
    "julia_pool": Script(
        "Coding for Reproducible Research, Exeter; fractals; multiprocessing.Pool",
        "coding-for-reproducible-research+CfRR_Courses/individual_modules/parallel_computing/complete_files/"
        "multiprocessing_fractal_complete.py",
        "fractal",
        settings={"cells": 500, "n_processes": 2, "n_slices": 20},
    ),
    "darts_pool": Script(
        "Micha Gorelick and Ian Ozsvald; Monte Carlo; multiprocessing.Pool, draws in workers",
        "mynameisfiber+high_performance_python_2e/09_multiprocessing/pi_estimation/pi_processes_parallel/"
        "pi_numpy_parallel_worker.py",
        "results, pi_estimate",
        replace={"np.random.seed()": "np.random.seed(1)"},
        arguments=("8", "--processes"),
    ),
    "shared_product": Script(
        "Migueloun; linear algebra; multiprocessing.shared_memory",
        "Migueloun+paquito/12_10/pmmult0.py",
        "C",
        settings={"N": 72},
        skip=("ptr.close()",),  # It would unmap the result before that is saved.
    ),
    # A second sample, chosen without a run under fuseline.
    "glacier": Script(
        "Margot Sirdey; glaciology",
        "MargotSirdey+python-packaging/materials/final_script.py",
        "S, H",
        settings={"resol": 128, "nt": 3000},
    ),
    "shock_tube": Script(
        "Kozo Fujii and Tomoaki Tatsukawa; gas dynamics",
        "kofujii1812+PythonCFD/chapter6-2-ShockTubeProblem-FDS.ipynb",
        "Q, Qext",
        cells=tuple(range(17)),
        settings={"jmax": 201, "dt": 0.001, "nmax": 200},
    ),
    "heat_elements": Script(
        "Lars Ruepke; geophysics; scipy.sparse",
        "lruepke+HTF_lecture/Summer2024/source/lecture4/python/2d_fem_steady_state.py",
        "T, Q_x, Q_y, K, EL2NOD",
        # With 101 nodes, some centres lie on the inclusion's edge, and the last bit of a mean picks their material.
        settings={"nx": 121, "ny": 121},
        skip=("tabulate",),
        beside=("Summer2024/source/lecture4/python/shapes.py",),
    ),
    "batch_reactor": Script(
        "Waterloo iGEM 2020; chemical kinetics; solve_ivp",
        "igem-waterloo+uwaterloo-igem-2020/batch_kinetics.py",
        "solution.t, solution.y",
        settings={"t": [0, 20]},
    ),
    "ofdm": Script(
        "kumarripan; wireless communication",
        "kumarripan+wireless_sim_py/Project-19_Python_OFDM_SystemDesign.py",
        "BER, ZFout, RxSamCP",
        settings={"nBlocks": 3000},
    ),
    "particle_filter": Script(
        "Atsushi Sakai; robotics; scipy.spatial",
        "AtsushiSakai+PythonRobotics/Localization/particle_filter/particle_filter.py",
        "h_x_est, h_x_dr, px, pw, PEst",
        within="main",
        settings={"NP": 300, "show_animation": False},
        beside=("utils",),
    ),
    "heston": Script(
        "Lech Grzelak; stochastic volatility; scipy.stats",
        "LechGrzelak+Computational-Finance-Course/Lecture 10- Monte Carlo Simulation of the Heston Model/Materials/"
        "HestonModelDiscretization.py",
        "optValueExact, OptPrice_EULER, OptPrice_AES, errorEuler, errorAES, S_AES[:, -1]",
        within="mainCalculation",
        settings={"NoOfPaths": 10_000},
        replace={"np.complex(": "complex("},  # NumPy has dropped this alias.
        tolerance=1e-6,  # The exact price is a small sum of large terms, and the errors are differences from it: 8e-9.
    ),
    "quantum_walkers": Script(
        "Logan Ritter; diffusion Monte Carlo; tqdm",
        "loganritter+Diffusion-Monte-Carlo/dmc.py",
        "DMC.energy_storage, DMC.hist_storage, DMC.points, DMC.flags",
        replace={
            "default_rng()": "default_rng(1)",
            "steps=2000": "steps=300",
            "N0=10000, Nmax=50000": "N0=1000, Nmax=5000",
        },
    ),
    "backprop": Script(
        "Lazy Programmer; neural networks",
        "lazyprogrammer+machine_learning_examples/ann_class/backprop.py",
        "W1, b1, W2, b2, costs, output",
        within="main",
        replace={"range(1000)": "range(10000)"},
    ),
    "bandits": Script(
        "Shangtong Zhang; reinforcement learning; tqdm",
        "ShangtongZhang+reinforcement-learning-an-introduction/chapter02/ten_armed_testbed.py",
        "average_rewards, rewards",
        within="figure_2_6",
        replace={"runs=2000": "runs=4", "../images/": "", "np.float": "float"},  # NumPy has dropped that alias.
    ),
    # Scripts that spend most of their time in their own array work and loops, with no solver from a library.
    "ray_tracer": Script(
        "James Bowman; ray tracing",
        "jamesbowman+raytrace/rt3.py",
        "color.x, color.y, color.z",
        replace={"(400, 300)": "(2560, 1440)"},
        skip=("Image",),  # It only writes the picture to a file.
    ),
    "erosion": Script(
        "Daniel Andrino; geomorphology",
        "dandrino+terrain-erosion-3-ways/simulation.py",
        "terrain, water, sediment, velocity",
        within="main",
        replace={"int(1.4 * dim)": "16"},
        beside=("util.py",),
    ),
    "tomography": Script(
        "csheaff; medical imaging; scipy.fftpack, Pillow",
        "csheaff+filt-back-proj/py/filtbackproj.py",
        "mySino, filtSino, recon",
        settings={"dTheta": 2},
        skip=(".canvas.", ".set_data("),  # These draw each angle in a window.
        beside=("py/SheppLogan.png",),
    ),
    "cyclic_spectrum": Script(
        "Sam Brown; signal processing",
        "777arc+PySDR/figure-generating-scripts/caf_demo.py",
        "signal, caf, scf",
        settings={"num_samples": 3000},
    ),
    "spiking": Script(
        "Fabrizio Musacchio; neuroscience",
        "FabrizioMusacchio+izhikevich_model/izhikevich_neuron_network_model.py",
        "firings, I_array[:, :100], v_array[:, :100], u_array[:, :100]",
        settings={"T": 8000},
        skip=("plt.",),  # Drawing would take most of the time.
    ),
    "changepoints": Script(
        "Gregory Gundersen; time series; scipy.stats",
        "gwgundersen+bocd/bocd.py",
        "R[::10], pmean, pvar",
        settings={"T": 2000},
    ),
    "lennard_jones": Script(
        "Michael Allen and Dominic Tildesley; molecular dynamics",
        "Allen-Tildesley+examples/python_examples/md_nve_lj.py",
        "r, v, f, total.pot, total.vir",
        replace={"json.load(sys.stdin)": "{'nblock': 2, 'nstep': 50}"},
        first=WRITE_LATTICE,
        beside=tuple(f"python_examples/{name}_module.py" for name in ("averages", "config_io", "lrc", "md_lj")),
    ),
    "fresnel": Script(
        "Konstantin Ladutenko; optics",
        "kostyfisik+fdtd-1d/fdtd-step4-Fresnel.py",
        "a1, a2, a3",
        settings={"size": 4000, "isOutput": False},
        replace={"xrange": "range"},  # Python 3 has dropped this name.
    ),
    "alignment": Script(
        "Robin Anwyl; bioinformatics",
        "robinanwyl+smith_waterman/smith_waterman.py",
        "pair.scores, pair.disp_alignments",
        skip=("import pandas",),  # Only printing needs it.
        then=ALIGN,
    ),
    "topics": Script(
        "Agustinus Kristiadi; topic models",
        "wiseodd+probabilistic-models/models/bayesian/lda_collapsed_gibbs.py",
        "Z, c_ik, c_vk, p_z_iv",
        replace={"range(1000)": "range(5000)"},
    ),
    **public_fresh.SCRIPTS,
}

# The commit of each checkout that its entries were written for.
COMMITS = {
    "777arc+PySDR": "43a420126121",
    "Allen-Tildesley+examples": "4818bc821a5a",
    "arjendeetman+TopOpt-MMA-Python": "051491ae257d",
    "artmenlope+double-slit-2d-schrodinger": "62a5261ec6e9",
    "astroML+astroML_figures": "742df9181f73",
    "AtsushiSakai+PythonRobotics": "b38c510e083d",
    "barbagroup+CFDPython": "92c822007082",
    "Ceyron+machine-learning-and-simulation": "b8ee2b117939",
    "chris1610+pbpython": "8a3206ccb06a",
    "coding-for-reproducible-research+CfRR_Courses": "5269d7d4067d",
    "csheaff+filt-back-proj": "633687a4a81c",
    "dandrino+terrain-erosion-3-ways": "58cdebf74bf9",
    "dynamicslab+databook_python": "318eeb1f0ae1",
    "fabridamicelli+kuramoto": "9f838bd6d731",
    "FabrizioMusacchio+izhikevich_model": "98280cafeee9",
    "gwgundersen+bocd": "c48ac42c8a07",
    "heinerigel+coursera": "04cc3be6dacc",
    "igem-waterloo+uwaterloo-igem-2020": "14e00cd2057e",
    "ipython-books+cookbook-2nd-code": "56bb11462b8d",
    "jakevdp+PythonDataScienceHandbook": "d66231454ef7",
    "jamesbowman+raytrace": "1b919d2573ec",
    "jostbr+shallow-water": "a4a1ad5e29d3",
    "kofujii1812+PythonCFD": "f67851f378ef",
    "kostyfisik+fdtd-1d": "7baa7e56a339",
    "kumarripan+wireless_sim_py": "362b9537f6b8",
    "lazyprogrammer+machine_learning_examples": "9c35878543c9",
    "LechGrzelak+Computational-Finance-Course": "f2c192d64a93",
    "loganritter+Diffusion-Monte-Carlo": "e4aeb249081a",
    "lruepke+HTF_lecture": "90a961156ea7",
    "lukepolson+youtube_channel": "3642cdd80f92",
    "MargotSirdey+python-packaging": "12f97976ff61",
    "Migueloun+paquito": "3adcb7c353f7",
    "mynameisfiber+high_performance_python_2e": "0dbb66c5bb0f",
    "numba+numba-examples": "c423f5419a45",
    "pmocz+latticeboltzmann-python": "4dbe2ed9e7ae",
    "pmocz+mcmc-python": "c0caf4370f8f",
    "pmocz+nbody-python": "980b2ab41e67",
    "robinanwyl+smith_waterman": "bd7fc7fcd1db",
    "rougier+from-python-to-numpy": "8a5f0d9973fe",
    "scipy-lectures+scientific-python-lectures": "817a97d8d9a2",
    "scipython+scipython-maths": "bc4bd5e7f307",
    "ShangtongZhang+reinforcement-learning-an-introduction": "96bc203617a7",
    "soanagno+ising-model-numba": "fdd92534f5cd",
    "williamgilpin+cphy": "18a218742c5a",
    "wiseodd+probabilistic-models": "cb5d5d833188",
    "yhilpisch+dawp": "f05f35843538",
    "zingale+hydro_examples": "55b7750a7644",
    **public_fresh.COMMITS,
}
