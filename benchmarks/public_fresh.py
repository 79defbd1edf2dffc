"""The sets of public scripts that were chosen, and given their sizes, without a run under fuseline.

The rules of public_table.py hold here too.
"""

from public_entry import SEABORN, Script

SEED_PYTHON = "import random\nrandom.seed(1)"
FLOW = (
    "from PIL import Image\n"
    "pictures = [numpy.asarray(Image.open(f'office.{n}.bmp').convert('L')) for n in (0, 1)]\n"
    "U, V = HornSchunck(*pictures, alpha=1.0, Niter=800)"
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
}

COMMITS = {
    "AbdullahK-Dev+Goldbach_Conjecture": "f476b0a84c82",
    "aegis4048+Petroleum_Engineering": "4eb51ebfd6a2",
    "Akavall+AntColonyOptimization": "c585c5cfc9b0",
    "BHeer42+OLG_Model_Value_Function_Iteration": "66f591c8693d",
    "cesar-hernando+Predator-Prey-Cellular-Automata": "d766d8fc261c",
    "ClayFlannigan+icp": "167cc4adc442",
    "dganguli+robust-pca": "1d83ffacda8a",
    "elvissoares+PyCahnHilliard": "58888118c626",
    "florianwittkamp+FD_ACOUSTIC": "3022a7298b20",
    "hsayama+PyCX": "928a7e10a5a7",
    "jeffmcm1977+CMBAnalysis_SummerSchool": "e49e944b6a23",
    "jte0419+Panel_Methods": "a7d05d865e90",
    "krasserm+bayesian-machine-learning": "23785e0d52f7",
    "louiscleen+energy-balance-model": "e79f1b64a119",
    "MizuhoAOKI+python_simple_mppi": "ee3e3bf97f60",
    "qiuqiangkong+fdtd": "f3ce970d4012",
    "sbyrnes321+tmm": "462b63b51747",
    "scivision+pyoptflow": "4485da929c55",
    "tamuhey+python_1d_dft": "80bbcca3d1ad",
    "trvrb+sismid": "93bc13c01257",
}
