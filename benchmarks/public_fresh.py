"""The sets of public scripts that were chosen, and given their sizes, without a run under fuseline.

The rules of public_table.py hold here too.
"""

from public_entry import SEABORN, Script

SEED_PYTHON = "import random\nrandom.seed(1)"
# Three clouds like those of the script's own file, with more points.
WRITE_CLUSTERS = (
    "clouds = numpy.random.normal([[0, 0], [8, 8], [-6, 9]], 1.5, (400, 3, 2))\n"
    "numpy.savetxt('data.csv', clouds.reshape(-1, 2), delimiter=',')"
)
# The light curve of the script's own example, with more points.
WRITE_LIGHT_CURVE = (
    "days = numpy.random.uniform(54000, 56000, 3000)\n"
    "light = numpy.random.normal(0.15 * numpy.sin(numpy.pi * days / 5), 0.5)\n"
    "numpy.savetxt('star.dat', numpy.c_[days, light, numpy.full(3000, 0.5)])"
)
FLOW = (
    "from PIL import Image\n"
    "pictures = [numpy.asarray(Image.open(f'office.{n}.bmp').convert('L')) for n in (0, 1)]\n"
    "U, V = HornSchunck(*pictures, alpha=1.0, Niter=800)"
)
# Each point of the script's two clouds becomes two that lie close together.
THICKEN_BUNNIES = (
    "for cloud in 'bunny_source.txt', 'bunny_target.txt':\n"
    "    numpy.savetxt(cloud, numpy.random.normal(numpy.loadtxt('data/' + cloud).repeat(2, axis=0), 0.001))"
)

SCRIPTS = {
    # Set A.
    "thin_films": Script(
        "Steven Byrnes; optics",
        "sbyrnes321+tmm/examples.py",
        "Rnorm, R45",
        within="sample1",
        replace={"num=400": "num=8000", "from .tmm_core": "from tmm_core"},
        then="sample1()",
        beside=("tmm_core.py",),
    ),
    "ant_colony": Script(
        "Akavall; optimisation",
        "Akavall+AntColonyOptimization/example.py",
        "ant_colony.pheromone, shortest_path[0], shortest_path[1]",
        replace={"distances, 1, 1, 100": "distances, 50, 10, 300"},
        beside=("ant_colony.py",),
    ),
    "closest_points": Script(
        "Clay Flannigan; robotics; scikit-learn",
        "ClayFlannigan+icp/test.py",
        "T, distances, C",
        within="test_icp",
        settings={"N": 1000},
        beside=("icp.py",),
    ),
    "kohn_sham": Script(
        "tamuhey; electronic structure",
        "tamuhey+python_1d_dft/numpy_1ddft.ipynb",
        "nx, energy[:20], log['energy'][1:]",
        cells=tuple(range(25)),
        settings={"n_grid": 600},
        skip=SEABORN,
    ),
    "wright_fisher": Script(
        "Trevor Bedford; population genetics",
        "trvrb+sismid/selection/mutation-drift-selection.py",
        "list(pop), list(pop.values()), list(fitness.values()), get_divergence_trajectory()",
        arguments=("--pop_size", "500", "--generations", "1500", "--summary"),
    ),
    "seismogram": Script(
        "Florian Wittkamp; geophysics",
        "florianwittkamp+FD_ACOUSTIC/Python/2D/FD_2D_DX4_DT2.py",
        "p, vx, vy, Seismogramm",
        settings={"nx": 60, "ny": 60, "T": 0.5, "yrec1": 20, "yrec3": 40}
        | dict.fromkeys(("xscr", "yscr", "xrec1", "xrec2", "yrec2", "xrec3"), 30),
        skip=("np.save(", "plt.draw("),
    ),
    "spinodal": Script(
        "Elvis Soares; materials science; scipy.fft, tqdm",
        "elvissoares+PyCahnHilliard/cahnhilliard.py",
        "c[:101:20], c[-1].mean()",
        settings={"Nsteps": 1000},
        skip=("FuncAnimation(", "ani.save("),
        tolerance=1e-3,  # The mixture is unstable. With the noise changed in its last bits, in NumPy: 3e-5.
    ),
    "swing_up": Script(
        "Mizuho Aoki; predictive control",
        "MizuhoAOKI+python_simple_mppi/notebooks/mppi_pendulum.ipynb",
        "pendulum.state, mppi.u_prev",
        cells=tuple(range(4)),
        settings={"sim_steps": 4, "sim_step": 1},
        skip=("IPython", "pendulum.show_animation(", "pendulum.save_animation("),
    ),
    "gaussian_process": Script(
        "Martin Krasser; Bayesian classification; scipy.optimize, scikit-learn",
        "krasserm+bayesian-machine-learning/gaussian-processes/gaussian_processes_classification.ipynb",
        # Its own search ends where rounding takes it, so its predictions are compared at a fixed kernel.
        "predict_pt(grid[::10, ::10].reshape(-1, 2), X, t, [1, 1]), pt_test_gpc, gpc.kernel_.theta",
        cells=tuple(range(1, 18)),
        beside=("gaussian-processes/gaussian_processes_util.py",),
        replace={"make_moons(200": "make_moons(90"},
    ),
    "source_panels": Script(
        "jte0419; aerodynamics",
        "jte0419+Panel_Methods/SP_Circle.py",
        "lam, Cp, Vx, Vy, CpXY",
        settings={"flagPlot": [0, 0, 1, 0, 1]},
        beside=("COMPUTE_IJ_SPM.py", "STREAMLINE_SPM.py"),
    ),
    "generations": Script(
        "Burkhard Heer; macroeconomics; scipy.interpolate",
        "BHeer42+OLG_Model_Value_Function_Iteration/RCh91v.py",
        "vr, vw, kgen, cgen, ngen",
        settings={"na": 26, "nq": 1},
        tolerance=1e-6,  # Savings lie at a flat maximum. With the discount changed in its last bit, in NumPy: 5e-8.
    ),
    "room_sound": Script(
        "Qiuqiang Kong; acoustics",
        "qiuqiangkong+fdtd/fdtd_2d.py",
        "u[::10], bound",
        settings={"self.nx": 300, "self.ny": 300},
        replace={"FDTD2D(duration=0.1": "FDTD2D(duration=0.12"},
        skip=("visualize(u",),
        first=SEED_PYTHON,
    ),
    "bootstrap": Script(
        "Eric Kim; statistics; pandas",
        "aegis4048+Petroleum_Engineering/Data Analysis/Non-Parametric Confidence Intervals with Bootstrap.ipynb",
        "bootstrap_data, boot_sum_stats, conf_int",
        cells=(*range(10), 12, 13),
        settings={"M": 1200},
        beside=("Data Analysis/sample_data",),
    ),
    "contagion": Script(
        "Hiroki Sayama; networks; NetworkX",
        "hsayama+PyCX/net-SIS-large-graph-parametersweep.py",
        "result",
        settings={"populationSize": 200, "numberOfLinks": 500, "maxTime": 12},
        skip=("pycxsimulator",),  # It only opens a window.
        first=SEED_PYTHON,
    ),
    "predators": Script(
        "César Hernando; ecology",
        "cesar-hernando+Predator-Prey-Cellular-Automata/ca_pred_prey_probabilistic.py",
        "all_populations, mean_populations, std_populations",
        within="phase_diagram_init_pop",
        settings={"num_steps": 30},
        replace={"np.linspace(0,1,10)": "np.linspace(0, 1, 1)"},
        skip=("import pygame", "savefig("),
        first=SEED_PYTHON,
    ),
    "microwave_sky": Script(
        "Jeff McMahon and Renée Hložek; cosmology",
        "jeffmcm1977+CMBAnalysis_SummerSchool/CMB_School_Part_01.ipynb",
        "CMB_T[::8, ::8]",
        cells=(0, 5, 7, 8, 9),
        replace={"2**10": "3072"},
        skip=("astropy", "Plot_CMB_Map("),  # Drawing would take most of the time.
        beside=("CAMB_fiducial_cosmo_scalCls.dat",),
    ),
    "optical_flow": Script(
        "Michael Hirsch; computer vision; scipy.signal, Pillow",
        "scivision+pyoptflow/src/pyoptflow/hornschunck.py",
        "U, V",
        then=FLOW,
        beside=tuple(f"src/pyoptflow/tests/data/office/office.{n}.bmp" for n in (0, 1)),
    ),
    "energy_balance": Script(
        "louiscleen; climate; pandas",
        "louiscleen+energy-balance-model/scripts/run_model.py",
        "T_history[::10], T_global",
        within="main",
        replace={".parents[1]": ".parent"},
        skip=("plt.style.use(",),
        first="import sys\nsys.path.append('src')",
        beside=("src", "configs", "data"),
    ),
    "goldbach": Script(
        "AbdullahK-Dev; number theory",
        "AbdullahK-Dev+Goldbach_Conjecture/GB_Algorithm_v1.py",
        "gb_pairs, p_nums",
        first="input = lambda prompt: 300_000",
    ),
    "watermark": Script(
        "Deep Ganguli; robust principal components",
        "dganguli+robust-pca/examples/image_watermark_removal.py",
        "L_image, S_image",
        within="main",
        beside=("r_pca.py",),
    ),
    # Set B.
    "spin_chain": Script(
        "James Garrison and Ryan Mishmash; quantum magnets; scipy.sparse",
        "simple-dmrg+simple-dmrg/simple_dmrg_02_finite_system.py",
        "energy",
        within="finite_system_algorithm",
        replace={"[10, 20, 30, 40, 40]": "[10, 20]"},
    ),
    "perlin_noise": Script(
        "Pierre Vigier; procedural textures",
        "pvigier+perlin-numpy/perlin_numpy/perlin3d.py",
        "noise",
        replace={"from .perlin2d": "from perlin2d"},
        then="noise = generate_fractal_noise_3d((32, 192, 192), (1, 4, 4), 4, tileable=(True, False, False))",
        beside=("perlin_numpy/perlin2d.py",),
    ),
    "genetic_tour": Script(
        "Guo Fei; genetic algorithms; scipy.spatial",
        "guofei9987+scikit-opt/examples/demo_ga_tsp.py",
        "best_distance, ga_tsp.generation_best_Y, best_points",
        beside=("sko",),
    ),
    "hartree_fock": Script(
        "nickelandcopper; quantum chemistry; scipy.special, scipy.linalg",
        "nickelandcopper+HartreeFockPythonProgram/Hartree_Fock_Program.ipynb",
        "total_energies, S, T, Vne, Vee",
        cells=tuple(range(10)),
    ),
    "hard_cores": Script(
        "Paul Keeler; spatial statistics",
        "hpaulkeeler+posts/MaternHardcoreRectangle/MaternHardcoreRectangle.py",
        "numbPointsAll, numbPointsAll_I, numbPointsAll_II, xxMaternII, yyMaternII",
        replace={"10**3": "4000"},
    ),
    "kohonen_map": Script(
        "Giuseppe Vettigli; self-organising maps; scikit-learn",
        "JustGlowing+minisom/examples/HandwrittenDigits.ipynb",
        "som.get_weights()",
        cells=(0,),
        replace={
            "!pip install minisom": "pass",
            "%load_ext autoreload": "",
            "'triangle')": "'triangle', random_seed=1)",
        },
        skip=("sys.path.insert(",),
        beside=("minisom.py",),
    ),
    "sound_pulse": Script(
        "thiagonds65; acoustics",
        "thiagonds65+two-dimensional-wave/volfin-rec.py",
        "uarray",
        settings={"L": 1500, "W": 1500},
        skip=("FuncAnimation(", "ani.save("),
    ),
    "daisyworld": Script(
        "wtkearney; climate and life; scipy.ndimage, scipy.stats",
        "wtkearney+2D-Daisyworld/Daisyworld.py",
        "temp_results, black_results['num'], white_results['num'], daisyworld.temp_map",
        within="build_static_plots",
        settings={"num_epochs": 60, "num_sims": 2},
        skip=("run_animation()",),
        first=SEED_PYTHON,
        then="build_static_plots()",
    ),
    "periodogram": Script(
        "Mathias Zechmeister; astronomy",
        "mzechmeister+GLS/python/gls.py",
        "gls.power, gls.freq, gls.pmax",
        first=WRITE_LIGHT_CURVE,
        arguments=("star.dat", "-noplot"),
    ),
    "brownian": Script(
        "Rajesh Singh; stochastic processes",
        "rajeshrinet+compPhy/notebooks/2016/SDE.ipynb",
        "R, ys",
        cells=(0, 1, 2, 7, 8, 9, 10),
        settings={"Ns": 500},
        replace={"1000000": "400000"},
    ),
    # Set C.
    "echo_state": Script(
        "Clemens Korndörfer; reservoir computing",
        "cknd+pyESN/mackey.ipynb",
        "pred_training, prediction[:100]",
        cells=(0,),
        beside=("pyESN.py", "mackey_glass_t17.npy"),
        tolerance=1e-8,  # It predicts a chaotic series from its own output: 6e-11.
    ),
    "dilute_gas": Script(
        "Alejandro Garcia; kinetic theory",
        "AlejGarcia+NM4P/Python/Dsmceq.ipynb",
        "x, v, coltot",
        cells=tuple(range(8)),
        replace={
            "input('Enter number of simulation particles: ')": "10000",
            "input('Enter total number of time steps: ')": "40",
            "print '": "# '",  # Python 3 has dropped this statement.
        },
        beside=("Python/nm4p",),
    ),
    "lstm": Script(
        "Eli Bendersky; language models",
        "eliben+deep-learning-samples/min-char-rnn/min-char-lstm.py",
        "smooth_loss",
        settings={"MAX_DATA": 10_000},
        replace={"list(set(data))": "sorted(set(data))"},  # A set's order changes from run to run.
        arguments=("min-char-rnn.py",),
        beside=("min-char-rnn/min-char-rnn.py",),
        tolerance=1e-6,  # Training amplifies rounding: 9e-9, and far more in the weights.
    ),
    "ion_gun": Script(
        "Particle In Cell Consulting; plasma physics",
        "particleincell+PICCBlog/rz-pic/rz-pic.py",
        "phi, den, efz, efr, [part.pos for part in particles]",
        replace={"seed()": "seed(1)", "1000+1": "250"},
        skip=("plot(sub", "pl.draw(", "pl.pause("),
    ),
    "poisson_matrix": Script(
        "John Butler; numerical analysis",
        "john-s-butler-dit+Numerical-Analysis-Python/Chapter 09 - Elliptic Equations/"
        "903_Poisson Equation-Boundary.ipynb",
        "w, Ainv[::50]",
        cells=tuple(range(6)),
        settings={"N": 60},
        skip=("IPython", "imshow(", "clb", "tight_layout("),  # Drawing the matrices would take most of the time.
    ),
    "mean_shift": Script(
        "Matt Nedrich; clustering",
        "mattnedrich+MeanShift_py/mean_shift_runner.py",
        "mean_shift_result.shifted_points, mean_shift_result.cluster_ids",
        within="run",
        replace={'print "': '# "'},  # Python 3 has dropped this statement.
        first=WRITE_CLUSTERS,
        beside=("mean_shift.py", "mean_shift_utils.py", "point_grouper.py"),
    ),
    "aftershocks": Script(
        "Takahiro Omi; point processes; scipy.special",
        "omitakahiro+Hawkes/notebooks/demo.ipynb",
        "T, h2.parameter['mu'], h2.L",
        cells=(0, 1, 2, 3),
        beside=("Hawkes",),
    ),
    "optimal_growth": Script(
        "Hariharan Jayashankar; economics; scipy.optimize",
        "HariharanJayashankar+optimal_growth/2_value_iter/value_iter.py",
        "w, errors",
        settings={"iter": 25},
        replace={"np.empty_like(grid)": "np.zeros_like(grid)"},  # It would start from whatever the memory held.
        skip=("sys.path.insert(", "savefig("),
        beside=("2_value_iter/bellman_val.py", "1_analytic_bellman/analytic_bellman.py"),
    ),
    "ulam_spiral": Script(
        "jmemcc; number theory",
        "jmemcc+ulam-spiral/ulam.py",
        "all_coords, prime_coords",
        within="plot_spiral",
        first="input = lambda prompt: 2_000_000",
    ),
    "point_drift": Script(
        "Siavash Khallaghi; shape registration",
        "siavashk+pycpd/examples/bunny_rigid_3D.py",
        "reg.TY, reg.R, reg.t",
        within="main",
        replace={"register(callback)": "register()", "data/bunny": "bunny"},
        first=THICKEN_BUNNIES,
        beside=("pycpd", "data"),
    ),
}

COMMITS = {
    "AbdullahK-Dev+Goldbach_Conjecture": "f476b0a84c82",
    "aegis4048+Petroleum_Engineering": "4eb51ebfd6a2",
    "Akavall+AntColonyOptimization": "c585c5cfc9b0",
    "AlejGarcia+NM4P": "5d071c8044f6",
    "BHeer42+OLG_Model_Value_Function_Iteration": "66f591c8693d",
    "cesar-hernando+Predator-Prey-Cellular-Automata": "d766d8fc261c",
    "cknd+pyESN": "de294b637450",
    "ClayFlannigan+icp": "167cc4adc442",
    "dganguli+robust-pca": "1d83ffacda8a",
    "eliben+deep-learning-samples": "26e866b5c42f",
    "elvissoares+PyCahnHilliard": "58888118c626",
    "florianwittkamp+FD_ACOUSTIC": "3022a7298b20",
    "guofei9987+scikit-opt": "adfd8e5a7190",
    "HariharanJayashankar+optimal_growth": "5d984ab32a0e",
    "hpaulkeeler+posts": "2ce4acc0026e",
    "hsayama+PyCX": "928a7e10a5a7",
    "jeffmcm1977+CMBAnalysis_SummerSchool": "e49e944b6a23",
    "jmemcc+ulam-spiral": "6ede5eb4ba8c",
    "john-s-butler-dit+Numerical-Analysis-Python": "fcf60980fde3",
    "jte0419+Panel_Methods": "a7d05d865e90",
    "JustGlowing+minisom": "2eb8bd75596c",
    "krasserm+bayesian-machine-learning": "23785e0d52f7",
    "louiscleen+energy-balance-model": "e79f1b64a119",
    "mattnedrich+MeanShift_py": "353fc7dc7f1d",
    "MizuhoAOKI+python_simple_mppi": "ee3e3bf97f60",
    "mzechmeister+GLS": "4d557feb04a4",
    "nickelandcopper+HartreeFockPythonProgram": "f42d76fe6eea",
    "omitakahiro+Hawkes": "f28d8bb40a03",
    "particleincell+PICCBlog": "91e69bb5c1a8",
    "pvigier+perlin-numpy": "5e26837db140",
    "qiuqiangkong+fdtd": "f3ce970d4012",
    "rajeshrinet+compPhy": "00cef9a83646",
    "sbyrnes321+tmm": "462b63b51747",
    "scivision+pyoptflow": "4485da929c55",
    "siavashk+pycpd": "e5ca02d2501f",
    "simple-dmrg+simple-dmrg": "1fc68d1e03d0",
    "tamuhey+python_1d_dft": "80bbcca3d1ad",
    "thiagonds65+two-dimensional-wave": "c9f40bea76a5",
    "trvrb+sismid": "93bc13c01257",
    "wtkearney+2D-Daisyworld": "dfb26f201084",
}
